"""Images in rows and chats: reading their files, and the tokens that stand for them."""
