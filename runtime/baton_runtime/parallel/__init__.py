"""Communication among the ranks of a replica: process groups, collectives and pipeline transfers."""
