"""What examining a model found: how it must be fed, what it gives, and in which ways its answers stay right."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

Side: TypeAlias = Literal["right", "left"]


class Feeding(Struct, frozen=True):
    """How a model's inputs differ from columns with any number of rows first."""

    #: Inputs with no dimension for rows, such as a sample rate. Only rows that agree on them run together.
    settings: tuple[str, ...] = ()
    #: Inputs of shape [rows, 1] that are given a scalar for each row.
    scalars: tuple[str, ...] = ()
    #: The inputs whose rows are on another dimension than the first, as those of a time-major RNN are.
    axes: dict[str, int] = field(default_factory=dict)
    #: Its batch size, if that is fixed. Copies of a row fill it.
    fixed_rows: int | None = None
    #: It fails on one row, so it is always given a copy of a row as well.
    spare_row: bool = False

    @property
    def fills(self) -> bool:
        return self.spare_row or (self.fixed_rows or 1) > 1

    def filled(self, rows: int) -> int:
        return self.fixed_rows or rows + self.spare_row


class Output(Struct, frozen=True):
    #: Of one row, with -1 for a length that varies.
    shape: tuple[int, ...]
    #: That length is the inputs'.
    keeps_length: bool = False
    #: The dimension that holds rows. With none, all of it belongs to the one row that ran.
    axis: int | None = 0
    #: It loses dimensions whose size is 1.
    squeezed: bool = False
    #: Whether it is right beside other rows, and on which sides those may be padded, the best first.
    batches: bool = True
    sides: tuple[Side, ...] = ()
    #: Why it is not batched, or else why it is not padded.
    because: str = ""
    finite: bool = True


class IdCheck(Struct, frozen=True):
    """The part of a model that works out where in its tables to look."""

    #: In ONNX. Each of its outputs holds indices.
    graph: bytes
    inputs: tuple[str, ...]
    #: The sizes of the table's dimensions that each output indexes.
    sizes: dict[str, list[int]]


class Verdict(Struct, frozen=True):
    outputs: dict[str, Output]
    #: Why each of its other outputs can't be served.
    unreadable: dict[str, str] = field(default_factory=dict)
    feeding: Feeding = Feeding()
    #: The shortest length that it ran at, and the longest if it failed past that.
    shortest: int = 1
    longest: int | None = None
    #: None where no row can hold an id outside its tables.
    ids: IdCheck | None = None
    #: Which kind of generated numbers it took.
    style: int = 0
