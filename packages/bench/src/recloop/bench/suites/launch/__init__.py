"""Launchers compared on Fashion-MNIST."""
