"""What the model reads besides the conversation, and how a long conversation is kept in bounds."""
