"""Small networks on the hidden state at the exit layer, and the folders that they are kept in."""
