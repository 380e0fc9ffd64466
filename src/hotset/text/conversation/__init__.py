"""What prompts, replies and grammars share: messages, tools, schemas, and how a model writes them."""
