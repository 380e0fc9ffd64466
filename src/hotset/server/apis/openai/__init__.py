"""OpenAI's completions, chat completions and Responses APIs."""
