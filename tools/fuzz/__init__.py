"""Feeds damaged images to the native engine, built with AddressSanitizer and UBSan."""
