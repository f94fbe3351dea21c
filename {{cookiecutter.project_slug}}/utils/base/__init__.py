"""What everything else stands on: errors, files, text, signals and pictures. No torch here."""
