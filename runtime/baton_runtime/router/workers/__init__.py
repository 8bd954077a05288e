"""The workers as a router knows them: discovery, connections, health and routing."""
