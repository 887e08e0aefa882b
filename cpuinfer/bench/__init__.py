"""Speed through the engine, beside what the machine allows."""
