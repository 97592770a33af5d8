//! The state that the CDC Control task keeps, such as `TFEND/CS/0x0000002A000001F00003/TS/2024-01-31T02:00:00/`.

use std::fmt;

use nightload_core::{Error, Result};

const LSN_DIGITS: usize = 20;
const FINISH: &str = "let the SSIS package finish one more run, then import again; or use --offline to leave the state \
                      out, so that the first run reads the tables in full";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lsn(u128);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{:0LSN_DIGITS$X}", self.0)
    }
}

/// The last LSN whose changes the warehouse has. Only a run that ended well leaves one that can be trusted.
pub fn parse_last_lsn(state: &str) -> Result<Lsn> {
    let state = state.trim().to_uppercase();
    let parts: Vec<_> = state.split('/').map(str::trim).collect();
    let unsafe_state = |reason: &str| Err(Error::setup(format!("it cannot be taken over, because {reason}"), FINISH));
    match parts[0] {
        "TFEND" => {}
        "" | "INITIAL" if parts.len() == 1 => return unsafe_state("it is empty: SSIS has not loaded anything"),
        "ILSTART" => return unsafe_state("the initial load is running or has failed (ILSTART)"),
        "ILEND" => return unsafe_state("the changes made during the initial load have not been loaded yet (ILEND)"),
        name @ ("ILUPDATE" | "TFSTART" | "TFREDO") => {
            return unsafe_state(&format!("a run is under way or has failed, and may be partly applied ({name})"));
        }
        "ERROR" => return unsafe_state("the last run failed (ERROR)"),
        _ => return Err(build_malformed_error("it does not start with the name of a state")),
    }
    let (mut last, mut rest) = (None, &parts[1..]);
    loop {
        rest = match rest {
            ["CS", lsn, rest @ ..] if last.is_none() => {
                last = Some(read_lsn(lsn)?);
                rest
            }
            ["CE", ..] => return unsafe_state("it holds the end of a range that was not finished (CE)"),
            ["ER", ..] => return unsafe_state("the last run failed (ER)"),
            // The initial range stays for a while after the load. Changes in it can be applied twice without harm.
            ["IR", _, _, rest @ ..] | ["TS", _, rest @ ..] => rest,
            [] | [""] => break,
            _ => return Err(build_malformed_error("a part of it is unknown, repeated or cut short")),
        };
    }
    match last {
        None => Err(build_malformed_error("it has no CS part")),
        Some(Lsn(0)) => unsafe_state("its LSN is zero"),
        // A state that was cut off within its LSN would name a much earlier one.
        Some(_) if parts.len() == 3 && parts[2].len() < 2 + LSN_DIGITS => Err(build_malformed_error("it is cut short")),
        Some(lsn) => Ok(lsn),
    }
}

fn read_lsn(text: &str) -> Result<Lsn> {
    let is_hex = |digits: &&str| digits.len() <= LSN_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let number = text.strip_prefix("0X").filter(is_hex).and_then(|digits| u128::from_str_radix(digits, 16).ok());
    number.map(Lsn).ok_or_else(|| build_malformed_error("its LSN is not 0x and up to 20 hex digits"))
}

fn build_malformed_error(reason: &str) -> Error {
    Error::setup(
        format!("it cannot be read: {reason}"),
        "give the whole `state` column of cdc_states, such as TFEND/CS/0x0000002A000001F00003/TS/2024-01-31T02:00:00/",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const LSN: &str = "0x0000002A000001F00003";
    const TIME: &str = "TS/2024-01-31T02:00:00.1234567/";

    #[test]
    fn a_finished_run_gives_its_lsn_however_it_is_spelled() {
        for state in [
            format!("TFEND/CS/{LSN}/{TIME}"),
            format!(" tfend/cs/{}/{TIME}\r\n", LSN.to_lowercase()),
            format!("TFEND/CS/0x2A000001F00003/{TIME}"),
            format!("TFEND/CS/{LSN}/IR/0x01/0x02/{TIME}"),
            format!("TFEND/CS/{LSN}"),
        ] {
            assert_eq!(parse_last_lsn(&state).unwrap().to_string(), LSN, "{state}");
        }
    }

    #[test]
    fn every_other_state_is_refused_with_its_reason() {
        for (state, reason) in [
            (String::new(), "it is empty"),
            (format!("ILSTART/IR/{LSN}//{TIME}"), "the initial load is running"),
            (format!("ILEND/IR/{LSN}/{LSN}/{TIME}"), "during the initial load"),
            (format!("ILUPDATE/CS/{LSN}/CE/{LSN}/{TIME}"), "partly applied (ILUPDATE)"),
            (format!("TFSTART/CS/{LSN}/CE/{LSN}/{TIME}"), "partly applied (TFSTART)"),
            (format!("TFREDO/CS/{LSN}/CE/{LSN}/{TIME}"), "partly applied (TFREDO)"),
            (format!("ERROR/CS/{LSN}/{TIME}ER/time out/"), "the last run failed"),
            (format!("TFEND/CS/{LSN}/CE/{LSN}/{TIME}"), "not finished"),
            (format!("TFEND/CS/0x00/{TIME}"), "zero"),
            (format!("TFEND/CS/{LSN}0/{TIME}"), "20 hex digits"),
            (format!("TFEND/CS/0x+1/{TIME}"), "20 hex digits"),
            (format!("TFEND/CS/{LSN}/CS/0x01/"), "repeated"),
            (format!("TFEND/{TIME}"), "no CS"),
            ("TFEND/CS/0x0000002A".to_owned(), "cut short"),
            (LSN.to_owned(), "name of a state"),
        ] {
            let error = parse_last_lsn(&state).unwrap_err().to_string();
            assert!(error.contains(reason), "{state}: {error}");
        }
    }

    #[test]
    fn a_damaged_state_is_refused_or_gives_the_lsn_that_it_spells() {
        let pieces =
            ["TFEND", "TFSTART", "/", "//", "CS", "/CE/", "IR", "ER", "0x", "0", "F", "é", "ß", "\0", " ", LSN];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(2012), 0);
        for _ in 0..20_000 {
            let mut state: Vec<char> = format!("TFEND/CS/{LSN}/{TIME}").chars().collect();
            for _ in 0..random.usize(1..4) {
                let start = random.usize(..=state.len());
                let end = (start + random.usize(..6)).min(state.len());
                let piece = if random.bool() { pieces[random.usize(..pieces.len())] } else { "" };
                state.splice(start..end, piece.chars());
            }
            let state: String = state.into_iter().collect();
            let Ok(Lsn(number)) = parse_last_lsn(&state) else { continue };
            accepted += 1;
            let plain = state.to_uppercase().replace(' ', "");
            let spelled = plain.split_once("/CS/0X").unwrap().1.split('/').next().unwrap();
            assert!(plain.starts_with("TFEND/"), "{state:?}");
            assert_eq!(spelled.trim_start_matches('0'), format!("{number:X}"), "{state:?}");
        }
        assert!((1000..19_000).contains(&accepted), "{accepted}");
    }
}
