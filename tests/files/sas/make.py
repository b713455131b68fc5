"""Write trial.sas7bdat and its catalogue of value labels, which pyreadstat can read but not write.

Run it in this folder, with the C library ReadStat installed (Debian's libreadstat1).
"""

import ctypes
from contextlib import contextmanager

STRING, DOUBLE = 0, 5
COLUMNS = {
    "arm": (b"ARM", [1, 2, 3, 1, 2, 3, 1, 2]),
    "site": (b"", [b"Oslo", b"Bergen", b"", b"Oslo", b"Bergen", b"Oslo", b"Bergen", b"Oslo"]),
    "visit": (b"MONYY7", [23376 + 31 * k for k in range(8)]),  # days since 1960
    "seen": (b"DATETIME20", [(23376.5 + k) * 86400 for k in range(8)]),  # seconds since 1960
    "waited": (b"TIME8", [36000 * k for k in range(8)]),  # seconds
    "y": (b"", [3.1, 4.9, 7.2, None, 11.1, 13.0, 14.2, 17.5]),
}

pointer, library = ctypes.c_void_p, ctypes.CDLL("libreadstat.so.1")
for function in (library.readstat_writer_init, library.readstat_add_label_set, library.readstat_add_variable):
    function.restype = pointer


@contextmanager
def writing(path):
    with open(path, "wb") as file:
        kind = ctypes.CFUNCTYPE(ctypes.c_ssize_t, pointer, ctypes.c_size_t, pointer)
        write = kind(lambda data, size, _: file.write(ctypes.string_at(data, size)))
        writer = pointer(library.readstat_writer_init())
        library.readstat_set_data_writer(writer, write)
        yield writer
        assert library.readstat_end_writing(writer) == 0


with writing("trial.sas7bdat") as writer:
    variables = {}
    for name, (form, _) in COLUMNS.items():
        kind = STRING if name == "site" else DOUBLE
        variables[name] = pointer(library.readstat_add_variable(writer, name.encode(), kind, ctypes.c_size_t(8)))
        library.readstat_variable_set_format(variables[name], form)
    library.readstat_begin_writing_sas7bdat(writer, None, ctypes.c_long(8))
    for row in range(8):
        library.readstat_begin_row(writer)
        for name, (_, values) in COLUMNS.items():
            if values[row] is None:
                library.readstat_insert_missing_value(writer, variables[name])
            elif name == "site":
                library.readstat_insert_string_value(writer, variables[name], values[row])
            else:
                library.readstat_insert_double_value(writer, variables[name], ctypes.c_double(values[row]))
        library.readstat_end_row(writer)

with writing("trial.sas7bcat") as writer:
    labels = pointer(library.readstat_add_label_set(writer, DOUBLE, b"ARM"))
    for code, label in [(1, b"placebo"), (2, b"low"), (3, b"high")]:
        library.readstat_label_double_value(labels, ctypes.c_double(code), label)
    library.readstat_begin_writing_sas7bcat(writer, None)
