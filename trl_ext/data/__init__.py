"""Dataset layouts, chats, splits and lengths. No trainer is needed to use them."""
