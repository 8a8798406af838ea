"""Operations tuned per device. Each computes the same function as its textbook form."""
