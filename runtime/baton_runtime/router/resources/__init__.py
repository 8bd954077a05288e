"""The router's memory and threads, and how requests share them."""
