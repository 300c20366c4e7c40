"""Operations on PyTensor graphs that know nothing about models."""
