"""OpenAI's Responses API, as a translation to and from the pipeline's chat."""
