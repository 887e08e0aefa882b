"""OpenAI's batch files, answered without HTTP: a request on each line, and a result for each."""
