"""Local files and URLs behind one interface."""
