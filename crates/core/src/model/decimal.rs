//! Exact decimals, encoded as PostgreSQL's `numeric`: groups of four digits after a header.

use std::fmt;

const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xC000;
const INFINITY: u16 = 0xD000;
const MINUS_INFINITY: u16 = 0xF000;
const MAX_SCALE: i64 = 16_383;
const MAX_INTEGER_DIGITS: i64 = 131_072;
const POWERS: [i128; 39] = {
    let (mut powers, mut at) = ([1; 39], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Decimal<'a> {
    bytes: &'a [u8],
    /// The power of 10,000 of the first group.
    weight: i32,
    sign: u16,
    /// How many fractional digits are shown.
    scale: i32,
}

impl<'a> Decimal<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let header: &[u8; 8] = bytes.first_chunk()?;
        let word = |index: usize| u16::from_be_bytes([header[index], header[index + 1]]);
        let decimal = Self { bytes, weight: (word(2) as i16).into(), sign: word(4), scale: word(6).into() };
        (bytes.len() == 8 + 2 * usize::from(word(0))).then_some(decimal)
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Appends bytes that are the same for equal numbers, however many zeros they show, and sort like positive ones.
    pub fn write_canonical(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.bytes[4..6]);
        if self.bytes.len() > 8 {
            out.extend_from_slice(&((self.weight + 0x8000) as u16).to_be_bytes());
            out.extend_from_slice(&self.bytes[8..]);
        }
    }

    /// The number of fractional digits that it is written with.
    pub fn get_scale(self) -> i32 {
        self.scale
    }

    pub fn is_finite(self) -> bool {
        self.sign < NAN
    }

    /// Whether `decimal(precision, scale)` holds the number exactly.
    pub fn fits(self, precision: u16, scale: i16) -> bool {
        let mut places = self.list_digit_positions().filter(|place| self.get_digit(*place) != 0);
        let Some(lowest) = places.next() else { return self.is_finite() || self.sign == NAN };
        lowest >= -i32::from(scale) && places.next_back().unwrap_or(lowest) < i32::from(precision) - i32::from(scale)
    }

    /// The number times 10 to the power `scale`, if that is a whole number that fits.
    pub fn to_scaled(self, scale: i16) -> Option<i128> {
        let mut size = 0_i128;
        for (index, group) in self.bytes[8..].as_chunks().0.iter().enumerate() {
            let (group, place) = (u16::from_be_bytes(*group), (self.weight - index as i32) * 4 + i32::from(scale));
            let part = match place {
                _ if group == 0 => 0,
                0.. => POWERS.get(place as usize)?.checked_mul(group.into())?,
                _ => {
                    let unit = 10_u16.checked_pow(place.unsigned_abs()).filter(|unit| group % unit == 0)?;
                    (group / unit).into()
                }
            };
            size = size.checked_add(part)?;
        }
        (self.is_finite() && size < POWERS[38]).then_some(if self.sign == NEGATIVE { -size } else { size })
    }

    /// The powers of ten that have a stored digit.
    fn list_digit_positions(self) -> std::ops::Range<i32> {
        let groups = (self.bytes.len() as i32 - 8) / 2;
        (self.weight + 1 - groups) * 4..(self.weight + 1) * 4
    }

    fn get_digit(self, place: i32) -> u8 {
        let group = usize::try_from(self.weight - place.div_euclid(4)).ok();
        let group = group.and_then(|index| self.bytes.get(8 + 2 * index..)?.first_chunk().copied());
        (group.map_or(0, u16::from_be_bytes) / [1, 10, 100, 1000][place.rem_euclid(4) as usize] % 10) as u8
    }
}

impl fmt::Display for Decimal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use fmt::Write;
        match self.sign {
            NAN => return f.write_str("NaN"),
            INFINITY => return f.write_str("Infinity"),
            MINUS_INFINITY => return f.write_str("-Infinity"),
            NEGATIVE => f.write_char('-')?,
            _ => {}
        }
        let top = (0..self.list_digit_positions().end).rev().find(|place| self.get_digit(*place) != 0).unwrap_or(0);
        (-self.scale..=top).rev().try_for_each(|place| {
            if place == -1 {
                f.write_char('.')?;
            }
            f.write_char((b'0' + self.get_digit(place)).into())
        })
    }
}

/// Appends the encoding of `text`, or returns `None` if it is not a number.
pub fn parse(text: &str, out: &mut Vec<u8>) -> Option<()> {
    if let Some((_, sign)) =
        [("NaN", NAN), ("Infinity", INFINITY), ("-Infinity", MINUS_INFINITY)].iter().find(|(name, _)| *name == text)
    {
        out.extend([0, 0, *sign, 0].into_iter().flat_map(u16::to_be_bytes));
        return Some(());
    }
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (mantissa, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, i64::from(exponent.parse::<i32>().ok()?)),
        None => (unsigned, 0),
    };
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    let (top, scale) = (whole.len() as i64 + exponent, (fraction.len() as i64 - exponent).max(0));
    let is_number = whole.len() + fraction.len() > 0 && digits.clone().all(|digit| digit.is_ascii_digit());
    (is_number && top <= MAX_INTEGER_DIGITS && scale <= MAX_SCALE)
        .then(|| encode(text.starts_with('-'), digits.map(|digit| digit - b'0'), top as i32, scale as u16, out))
}

/// Appends the encoding of `units` divided by 10 to the power `scale`.
pub fn from_scaled(units: i128, scale: u8, out: &mut Vec<u8>) {
    // Most numbers can be cut into groups by machine arithmetic, once the fraction is whole groups.
    let padding = 10_u64.pow(u32::from(scale.wrapping_neg() % 4));
    if let Some(mut rest) = u64::try_from(units.unsigned_abs()).ok().and_then(|size| size.checked_mul(padding)) {
        let (mut groups, mut first) = ([0_u16; 5], 5);
        while rest != 0 {
            first -= 1;
            (groups[first], rest) = ((rest % 10_000) as u16, rest / 10_000);
        }
        let groups = &groups[first..groups.iter().rposition(|group| *group != 0).map_or(first, |last| last + 1)];
        let weight = if groups.is_empty() { 0 } else { 4 - first as i16 - i16::from(scale.div_ceil(4)) };
        let header = [groups.len() as u16, weight as u16, if units < 0 { NEGATIVE } else { 0 }, scale.into()];
        return header.iter().chain(groups).for_each(|word| out.extend_from_slice(&word.to_be_bytes()));
    }
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(units.unsigned_abs());
    encode(
        units < 0,
        digits.bytes().map(|digit| digit - b'0'),
        digits.len() as i32 - i32::from(scale),
        scale.into(),
        out,
    );
}

/// `top` is how many of the digits stand before the point.
fn encode(negative: bool, digits: impl Iterator<Item = u8>, top: i32, scale: u16, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; 8]);
    let mut weight = None;
    for (place, digit) in (i32::MIN..top).rev().zip(digits).filter(|(_, digit)| *digit != 0) {
        let group = place.div_euclid(4);
        let index = start + 8 + 2 * (*weight.get_or_insert(group) - group) as usize;
        out.resize(index + 2, 0);
        let sum = u16::from_be_bytes([out[index], out[index + 1]])
            + u16::from(digit) * [1, 10, 100, 1000][place.rem_euclid(4) as usize];
        out[index..].copy_from_slice(&sum.to_be_bytes());
    }
    let sign = if negative && weight.is_some() { NEGATIVE } else { 0 };
    let header = [((out.len() - start - 8) / 2) as u16, weight.unwrap_or(0) as u16, sign, scale];
    out[start..start + 8].copy_from_slice(header.map(u16::to_be_bytes).as_flattened());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(text: &str) -> Vec<u8> {
        let mut out = Vec::new();
        parse(text, &mut out).unwrap();
        out
    }

    #[test]
    fn numbers_keep_every_digit() {
        for text in ["0", "0.00", "-12.50", "10000", "0.00001", "123456789012345678901234567890.000000001", "NaN"] {
            assert_eq!(Decimal::new(&encoded(text)).unwrap().to_string(), text);
        }
        assert_eq!(Decimal::new(&encoded("1.5e-7")).unwrap().to_string(), "0.00000015");
        assert_eq!(parse("1,5", &mut Vec::new()), None);
    }

    #[test]
    fn scaling_is_exact_or_refused() {
        let mut out = Vec::new();
        from_scaled(-1250, 2, &mut out);
        assert_eq!(out, encoded("-12.50"));
        let number = Decimal::new(&out).unwrap();
        assert_eq!((number.to_scaled(4), number.to_scaled(1), number.to_scaled(0)), (Some(-125_000), Some(-125), None));
        assert!(number.fits(3, 1) && !number.fits(3, 2));
    }

    #[test]
    fn scaled_numbers_of_every_size_match_their_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (digits, zeros, scale) = (random.usize(..=38), random.usize(..8), random.u8(..=38));
            let units = random.i128(..) % POWERS[digits] / POWERS[zeros] * POWERS[zeros];
            let mut out = Vec::new();
            from_scaled(units, scale, &mut out);
            assert_eq!(out, encoded(&format!("{units}e-{scale}")));
            let scaled = |scale| Decimal::new(&out).unwrap().to_scaled(scale);
            assert_eq!(scaled(scale.into()), Some(units));
            assert_eq!(scaled(i16::from(scale) - 1), (units % 10 == 0).then_some(units / 10));
            assert_eq!(scaled(i16::from(scale) + 1), (units.abs() < POWERS[37]).then(|| units * 10));
        }
    }
}
