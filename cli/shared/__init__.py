"""What all commands share: flags from settings, help, output and exit statuses."""
