import psutil

from baton_runtime.parallel.init_groups import open_rendezvous
from baton_runtime.parallel.network import interface_towards


def test_the_rendezvous_listens_only_on_the_address_given():
    store = open_rendezvous("127.0.0.1")
    sockets = psutil.Process().net_connections()
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == store.port] == [
        "127.0.0.1"
    ]


def test_ranks_on_one_host_talk_over_loopback_by_name_and_in_each_address_family():
    hosts = ["localhost", *(entry.address for entry in psutil.net_if_addrs()["lo"] if entry.netmask)]
    assert {interface_towards(host, 1) for host in hosts} == {"lo"}
