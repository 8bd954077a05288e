"""The ways in which tokens reach experts on other ranks."""
