"""`rollmesh serve`: what is served, its replicas, and the HTTP front."""
