//! The values of `format` that are enforced. Any other is only a remark, as the standard says.

use super::pattern::Pattern;

/// Every day of every year, and the 29th of February in a leap year.
const DATE: &str = concat!(
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)",
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
);
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)";
const CLOCK_SPAN: &str = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)";
const LABEL: &str = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const ATOM: &str = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const GROUP: &str = "[0-9a-fA-F]{1,4}";
/// What any part of a URI may have.
const URI_LETTER: &str = r"[a-zA-Z0-9._~!$&'()*+,;=-]|%[0-9a-fA-F]{2}";

pub fn pattern(format: &str) -> Option<Pattern> {
    let regex = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[tT]{TIME}"),
        "duration" => format!(r"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({CLOCK_SPAN})?|{CLOCK_SPAN})"),
        "email" => format!(r"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})*"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uri" => {
            let segment = format!("({URI_LETTER}|[:@])");
            let rest = format!("({URI_LETTER}|[:@/?])*");
            let authority = format!(r"(({URI_LETTER}|:)*@)?(({URI_LETTER})*|\[{}\])(:\d*)?", ipv6());
            let path = format!("//{authority}(/{segment}*)*|/?({segment}+(/{segment}*)*)?");
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({path})(\?{rest})?(#{rest})?")
        }
        _ => return None,
    };
    Some(Pattern::parse(&format!("^({regex})$")).expect("these patterns are plain"))
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// Eight groups, of which one run may be left out, and the last two may be an IPv4 address.
fn ipv6() -> String {
    let last_two = format!("({GROUP}:{GROUP}|{})", ipv4());
    let shortened = (0..8).map(|after: usize| {
        let before =
            6_usize.checked_sub(after).map(|more| format!("({GROUP}(:{GROUP}){{0,{more}}})?")).unwrap_or_default();
        match after {
            0 => format!("{before}::"),
            1 => format!("{before}::{GROUP}"),
            _ => format!("{before}::({GROUP}:){{{}}}{last_two}", after - 2),
        }
    });
    format!("(({GROUP}:){{6}}{last_two}|{})", Vec::from_iter(shortened).join("|"))
}
