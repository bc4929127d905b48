"""`octavo bench`: loads for any server that speaks OpenAI's API, and what is made of them."""
