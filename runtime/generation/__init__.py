"""Text in and out of exported language models: tokenizers, chat templates, sampling, embeddings and reranking.

`sampling` and `decoding` run in a worker, and need only NumPy. `tokenizer`, `template` and `text_model` import the
`tokenizers` and Jinja libraries, so whoever does not always need them imports them late.
"""
