"""What every package may use: files, records, options, progress, plots, text and pools."""
