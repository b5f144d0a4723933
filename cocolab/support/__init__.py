"""What every package may use: files, options, progress, text and pools of workers."""
