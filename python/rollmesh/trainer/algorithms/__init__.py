"""Gives the training loop the data, the model calls and the steps of each kind of algorithm."""
