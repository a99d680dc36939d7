"""A language model's routes: OpenAI's completions, chats and responses, and Anthropic's messages.

The last two translate their requests into chats. Both `rollmesh serve` and the endpoint of a run's
agents answer with these routes.
"""
