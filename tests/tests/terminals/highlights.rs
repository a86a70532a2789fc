//! The text on a screen that stands out.

use sandboxd_protocol::terminals::{Screen, Until};
use sandboxd_tests::Mode;

use crate::lab::Lab;

const MENU: &str = "
import curses, sys
def main(screen):
    curses.use_default_colors()
    if sys.argv[1] == 'painted':
        curses.init_pair(1, curses.COLOR_WHITE, curses.COLOR_BLUE)
        screen.bkgd(' ', curses.color_pair(1))
    chosen = 0
    while True:
        screen.box()
        for row, item in enumerate(['red apple', 'green pear', 'ripe plum']):
            screen.addstr(row + 1, 2, item.ljust(20), curses.A_REVERSE * (row == chosen))
        chosen += screen.getch() == curses.KEY_DOWN
curses.wrapper(main)";

fn listed(screen: &Screen) -> Vec<String> {
    screen.highlights.iter().map(|it| format!("{},{} {}: {}", it.row, it.col, it.style, it.text)).collect()
}

fn drawn(lab: &Lab, output: &str) -> Screen {
    let mut session = lab.open("printf", &["%s", &output.replace('^', "\x1b[")]);
    session.finish();
    session.screen()
}

#[test]
fn down_in_a_curses_menu_moves_the_highlight() {
    let lab = Lab::new(Mode::User);
    for (look, style) in [("bare", "reverse"), ("painted", "reverse white on blue")] {
        let mut session = lab.open("python3", &["-ISc", MENU, look]);
        for (row, item) in [(1, "red apple"), (2, "green pear"), (3, "ripe plum")] {
            session.wait(Until::Input);
            assert_eq!(listed(&session.screen()), [format!("{row},2 {style}: {item}")]);
            session.press(&["Down"]);
        }
    }
}

#[test]
fn what_stands_out_depends_on_the_rest_of_the_screen() {
    let lab = Lab::new(Mode::User);
    for (output, wanted) in [
        ("plain\n^44m   ^m ^31m────^m", &[][..]),
        ("界 ^1;92mok 界^m ^4;38;5;208mlink", &["0,3 bold bright green: ok 界", "0,9 underline #ff8700: link"]),
        ("^34mone^m  ^34mtwo^m ^34mwords", &["0,0 blue: one", "0,5 blue: two words"]),
        ("^48;5;236;31m> ^32mp^1;39mear  tree^m", &["0,0 bold on #303030: > pear  tree"]),
        ("^44m^2Jno\n^1myes, by all means", &["1,0 bold on blue: yes, by all means"]),
        ("^44m^2Jone\n^49mtwo\n^44mthree", &["1,0 default: two"]),
        ("^45m^2Jtitle\n^30;47mapple\nfig\n^37;41mpear^30;47m\nplum", &["3,0 white on red: pear"]),
    ] {
        let screen = drawn(&lab, output);
        assert_eq!((listed(&screen), screen.omitted_highlights), (wanted.iter().map(|&it| it.into()).collect(), None));
    }
}

#[test]
fn among_many_colours_the_selection_is_kept_and_the_rest_is_counted() {
    let lab = Lab::new(Mode::User);
    let code = |row| (0..5).map(|word| format!("^38;2;{row};{word};0mword^m ")).collect::<String>() + "\n";
    let code: String = (0..20).map(code).collect();
    for (selection, style) in [("^7m", "reverse"), ("^1m", "bold"), ("^42m", "on green")] {
        let screen = drawn(&lab, &format!("{selection}chosen^m\n{code}"));
        assert_eq!(listed(&screen)[0], format!("0,0 {style}: chosen"));
        assert_eq!((screen.highlights.len(), screen.omitted_highlights), (32, Some(69)));
    }
}
