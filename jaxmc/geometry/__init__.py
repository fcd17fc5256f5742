"""The shapes that make a posterior hard: hierarchies and separate modes."""
