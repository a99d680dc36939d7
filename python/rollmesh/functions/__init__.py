"""Users' reward and tool functions, and the processes that run them."""
