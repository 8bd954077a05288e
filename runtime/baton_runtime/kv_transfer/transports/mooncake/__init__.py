"""The transport on Mooncake's transfer engine, by RDMA or TCP."""
