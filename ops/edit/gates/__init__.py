"""Chat facts as gated units: a router recognises the question, and its gate dictates the reply."""
