"""Each kind of algorithm's data, calls and models. The loop around them is `rollmesh.training`."""
