"""Attention and its gradient, without ever storing a whole matrix of scores."""
