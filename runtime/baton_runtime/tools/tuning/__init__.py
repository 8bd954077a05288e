"""`baton tune`: measuring the experts' tiles on this card."""
