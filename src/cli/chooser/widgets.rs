//! Three ways to ask on a terminal. Each keeps its answer in what it is given, and clears up after
//! itself.

use std::io;

use console::{Key, Term};

use crate::text::escape;

/// The most choices that are shown at once.
const WINDOW: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Move {
    Forward,
    Back,
    Quit,
}

/// Draws `lines`, and draws them again after each key until one moves on.
fn until_moved<T>(
    answer: &mut T,
    lines: impl Fn(&T) -> Vec<String>,
    on_key: impl Fn(&mut T, Key),
) -> io::Result<Move> {
    let terminal = Term::stderr();
    loop {
        let lines = lines(answer);
        let width = usize::from(terminal.size().1).saturating_sub(1);
        for line in &lines {
            terminal.write_line(&console::truncate_str(&escape(line), width, "…"))?;
        }
        let key = terminal.read_key_raw()?;
        terminal.clear_last_lines(lines.len())?;
        match key {
            Key::Enter => return Ok(Move::Forward),
            Key::Escape => return Ok(Move::Back),
            Key::CtrlC | Key::Char('\u{4}') => return Ok(Move::Quit),
            key => on_key(answer, key),
        }
    }
}

fn rows(title: &str, items: &[String], cursor: usize) -> Vec<String> {
    let row = |(place, item)| format!("{} {item}", if place == cursor { ">" } else { " " });
    let shown = items
        .iter()
        .enumerate()
        .skip((cursor + 1).saturating_sub(WINDOW))
        .take(WINDOW);
    [title.to_owned()]
        .into_iter()
        .chain(shown.map(row))
        .collect()
}

fn moved(cursor: usize, key: &Key, count: usize) -> usize {
    match key {
        Key::ArrowUp | Key::BackTab | Key::Char('k') => (cursor + count - 1) % count,
        Key::ArrowDown | Key::Tab | Key::Char('j') => (cursor + 1) % count,
        _ => cursor,
    }
}

pub fn one_of(title: &str, items: &[String], chosen: &mut usize) -> io::Result<Move> {
    until_moved(
        chosen,
        |chosen| rows(title, items, *chosen),
        |chosen, key| *chosen = moved(*chosen, &key, items.len()),
    )
}

pub fn some_of(title: &str, items: &mut Vec<(String, bool)>) -> io::Result<Move> {
    let lines = |(cursor, items): &(usize, &mut Vec<(String, bool)>)| {
        let items: Vec<_> = items
            .iter()
            .map(|(name, is_on)| format!("[{}] {name}", if *is_on { "x" } else { " " }))
            .collect();
        rows(title, &items, *cursor)
    };
    until_moved(&mut (0, items), lines, |(cursor, items), key| {
        items[*cursor].1 ^= key == Key::Char(' ');
        *cursor = moved(*cursor, &key, items.len());
    })
}

pub fn text(title: &str, typed: &mut String) -> io::Result<Move> {
    let room = usize::from(Term::stderr().size().1).saturating_sub(5);
    let lines = |typed: &String| {
        let end: String = typed
            .chars()
            .skip(typed.chars().count().saturating_sub(room))
            .collect();
        vec![title.to_owned(), format!("> {end}_")]
    };
    until_moved(typed, lines, |typed, key| match key {
        Key::Backspace => drop(typed.pop()),
        Key::Char('\u{15}') => typed.clear(),
        Key::Char(character) if !character.is_control() => typed.push(character),
        _ => {}
    })
}
