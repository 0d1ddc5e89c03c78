"""The mask table: its row schema, file layout, writer and readers."""
