"""The privacy accountant, and the ledger of what has been spent."""
