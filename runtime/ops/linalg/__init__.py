"""Matrix products and inverses."""
