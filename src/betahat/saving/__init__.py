"""The saved format: a record of plain values whose layout is declared here, apart from the classes that it restores."""
