"""What the five commands share: flags, exit statuses, messages, outputs and the journal."""
