"""Text in and out of exported language models: tokenizers, chat templates, sampling, embeddings and reranking.

`engine`, `sampling` and the decoders run in a worker. `tokenizer`, `template` and `text_model` import the
`tokenizers` and Jinja libraries, so whoever does not always need them imports them late.
"""
