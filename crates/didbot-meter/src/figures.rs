//! Numbers, written for people.

use bytesize::ByteSize;

/// `1234567` as `1,234,567`.
pub(crate) fn grouped(number: u64) -> String {
    match number / 1_000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1_000),
    }
}

/// `64 MiB` or `4.5 MiB`.
pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}

/// Microseconds in their two largest units, such as `2h 5m`.
pub(crate) fn duration(micros: u64) -> String {
    const UNITS: [(u64, &str); 4] = [(86_400, "d"), (3_600, "h"), (60, "m"), (1, "s")];
    let seconds = micros / 1_000_000;
    let Some(first) = UNITS.iter().position(|(length, _)| seconds >= *length) else {
        return format!("{}ms", micros.div_ceil(1_000));
    };
    let (length, unit) = UNITS[first];
    match UNITS.get(first + 1).map(|(next, unit)| (seconds % length / next, unit)) {
        Some((rest @ 1.., next_unit)) => format!("{}{unit} {rest}{next_unit}", seconds / length),
        _ => format!("{}{unit}", seconds / length),
    }
}
