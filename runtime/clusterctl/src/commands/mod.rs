//! The subcommands.

pub mod apply;
pub mod bench;
pub mod chat;
pub mod check;
pub mod dashboard;
pub mod diagnose;
pub mod down;
pub mod drill;
mod history;
pub mod kubernetes;
pub mod logs;
pub mod requests;
pub mod status;
pub mod systemd;
pub mod tune;
pub mod up;
pub mod usage;
pub mod verify;

fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}
