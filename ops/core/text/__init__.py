"""From records to conversations, and from those to the tokens that are scored."""
