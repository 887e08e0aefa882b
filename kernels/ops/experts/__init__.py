"""Mixtures of experts: choosing a row's experts, and grouping rows by expert."""
