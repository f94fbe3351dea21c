"""The HTML report: page.py writes it from data.py and details.py, and report.js explains it."""
