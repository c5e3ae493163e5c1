"""Tools that read a model file and write a better one. The modules here are shared by all the commands."""
