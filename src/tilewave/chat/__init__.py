"""Chats as text: a history through a model's template, and a reply into reasoning, an answer and tool calls."""
