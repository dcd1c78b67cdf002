"""The one owner of an optimizer's state."""
