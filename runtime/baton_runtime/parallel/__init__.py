"""What the ranks of a replica do together: meeting, collectives, and passing activations on."""
